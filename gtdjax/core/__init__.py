"""What every layer shares: pytree dataclasses, sweep axes and checks of numbers."""
