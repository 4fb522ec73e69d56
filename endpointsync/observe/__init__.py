"""What has happened, for `history` and `report`. Nothing that nginx serves depends on it."""
