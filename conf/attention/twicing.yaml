name: twicing
