"""What every layer needs: files, seeds, memory and limits."""
