"""The base class of losses, generators and rules, and the tables of custom generators."""
