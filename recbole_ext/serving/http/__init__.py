"""`recx serve`: an opened run behind HTTP."""
