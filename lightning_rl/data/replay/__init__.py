"""Where steps are kept, and how they become batches."""
