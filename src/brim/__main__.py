import sys

from brim.cli.main import main

sys.exit(main())
