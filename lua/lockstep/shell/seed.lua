--- Typed lines on rank r draw random numbers from this seed plus r, until one of them sets a seed. The agent applies
--- it, and the client writes it into a saved session.
return 1000
