"""From arrays and files to checked samples. Nothing here knows how a network is compiled."""
