"""Models answer one question: from a state under an action, what follows, and what does it pay?"""
