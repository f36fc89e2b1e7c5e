"""The file that `samebits record` keeps."""
