"""The nouns: models, episodes, policies and model families."""
