"""`fuse` and the layers: they recognise what a module computes, and run our code in its place.

trace/ finds out what a method computes, and bind/ turns that into a guard and a program. peers/
covers the code of peft and transformers that cannot be traced. attachment.py ties the result to a
module, and fuse.py does all this for a model.
"""
