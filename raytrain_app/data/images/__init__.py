"""Images in rows. The driver reads and checks each file, and the token cache carries its bytes to the workers."""
