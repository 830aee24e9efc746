import logging

from .runner import main

logging.disable(logging.WARNING)  # a seed's own line says whether the solver warned
main()
