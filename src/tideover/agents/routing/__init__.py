"""What every agent's router builds on, to find where its calls go and to change only their address."""
