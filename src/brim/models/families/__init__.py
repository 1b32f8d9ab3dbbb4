"""Each file here has `FAMILIES`, by `model_type`. A new one is found without being listed."""

from importlib import import_module
from pkgutil import iter_modules

from brim.models.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for file in iter_modules(__path__, f"{__name__}.")
    for model_type, family in import_module(file.name).FAMILIES.items()
}
