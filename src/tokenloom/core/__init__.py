"""The few types that every room speaks."""
