"""What a body of text over- and underuses, against a reference."""
