"""Models in which every token sees all the others: encoders of text, and vision towers.

Each family is a module here. It lists the layers, and says how its inputs reach them and what becomes of their outputs.
"""
