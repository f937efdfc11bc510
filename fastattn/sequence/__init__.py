"""Paddle's operators on ragged sequences: softmax, sums and padding."""
