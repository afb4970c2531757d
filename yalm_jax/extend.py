"""What a user's own parts are registered with and built from. docs/extending.md has an example of each."""

__all__: list[str] = []
