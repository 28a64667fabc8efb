"""From a file's bytes to pixels on a grid."""
