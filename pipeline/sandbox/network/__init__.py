"""The only way out of a sandbox: an HTTP proxy of the harness, which answers on the sandbox's loopback."""
