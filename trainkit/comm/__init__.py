"""How ranks talk: finding each other, the handshake that begins each collective, and the transport of tensors."""
