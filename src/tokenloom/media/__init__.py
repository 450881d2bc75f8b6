"""Pictures: reading their files, and turning them into tensors."""
