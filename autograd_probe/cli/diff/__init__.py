"""`autograd-probe diff` says what differs between two saved runs.

`counterparts.py` first puts the earlier report into the later one's names. The other files each compare one kind of
fact, and write a sentence for each difference. None of them looks at a line's number or a file's name.
"""
