"""Spools, fragments, codecs, the fragment index and blob stores."""
