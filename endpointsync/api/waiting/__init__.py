"""The route /wait, from its query to what this replica and the others know."""
