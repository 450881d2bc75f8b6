"""From a name or a folder to a config and tensors."""
