"""Steps that were logged earlier: in a table, in a Minari dataset, or in the replay of a run."""
