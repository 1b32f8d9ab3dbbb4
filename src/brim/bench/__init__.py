"""`brim bench serve`: a load for any server that speaks OpenAI's API, and its figures."""
