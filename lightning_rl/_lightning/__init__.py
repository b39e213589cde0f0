"""Every private use of Lightning or PyTorch, and every shortcut. Tests pin each behaviour."""
