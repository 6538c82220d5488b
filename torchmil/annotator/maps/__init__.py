"""Where each term lies: the cells, the head and its loss, and the one map that gives masks and outlines."""
