"""What `journals load` decides: the journals' columns, and which rows they lack."""
