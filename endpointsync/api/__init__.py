"""What an operator is told: health, status, metrics and the routes that serve them."""
