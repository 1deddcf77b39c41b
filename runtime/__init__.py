"""What every process needs: settings, logging, TLS, tokens and an event loop."""
