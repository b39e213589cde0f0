"""Tables as people keep them. All but `options` need the offline extra."""
