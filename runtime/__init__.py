"""What every process needs: settings, logging and an event loop."""
