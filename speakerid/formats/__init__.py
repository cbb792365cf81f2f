"""The records and schemas of stored files, with a reader for each released format version."""
