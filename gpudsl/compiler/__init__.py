"""From a graph to scheduled loops. No part of it knows what language the loops are printed in."""
