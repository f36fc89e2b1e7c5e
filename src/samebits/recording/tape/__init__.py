"""The file that `samebits record` keeps, called a *tape* in the code to tell it from the recording of a trial."""
