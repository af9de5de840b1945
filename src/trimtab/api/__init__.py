"""The public names. `trimtab` itself exports them."""
