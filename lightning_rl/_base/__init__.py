"""What every layer needs: files, seeds, memory, spaces, specs, and the seams' protocols."""
