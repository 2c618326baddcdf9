"""The router: `choose` picks a token's experts from its logits, and `gate` computes those."""
