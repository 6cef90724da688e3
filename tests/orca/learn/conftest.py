from tests import summary_tables

context = summary_tables.context
