"""Files of bags: the field's formats, slide features, and our own shards."""
