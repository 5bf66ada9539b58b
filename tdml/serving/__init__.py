"""Online serving: signed requests and answers, and the replay of a sample of them."""
