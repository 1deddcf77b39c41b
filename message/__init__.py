"""Messages in the forms that users and engines take them in. No I/O."""
