"""What every stage needs: errors, records, files, locks, the cache and text."""
