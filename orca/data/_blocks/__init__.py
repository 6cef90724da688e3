"""Holds rows in Ray's object store, and moves a Spark DataFrame's rows there."""
