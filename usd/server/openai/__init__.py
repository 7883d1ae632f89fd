"""The OpenAI protocol: request schemas, preprocessing and responses."""
