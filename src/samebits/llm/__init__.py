"""How often a language model's answers agree: from a model in this process, from a server, or from files."""
