"""Several ranks: how they meet, exchange rows and keep in step, and who starts them."""
