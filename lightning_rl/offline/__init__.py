"""All that concerns logs: reading and writing them, learning from them, and judging by them."""
