catalogue:
  summary: A year of a UK gift shop's sales, without returns, with titles. Each guest's invoice is a user
  credit: Chen, Sain and Guo (2012); UCI Machine Learning Repository
  terms: CC BY 4.0.
  format: table
  urls: [https://archive.ics.uci.edu/static/public/352/online+retail.zip]
  columns: {user: CustomerID, item: StockCode, time: InvoiceDate}
  session: InvoiceNo
  title: Description
  where: [Quantity>0]
  # Measured on a copy of the table. The publisher's 541,909 rows include 10,624 returns and write-offs.
  counts: {users: 6531, items: 3941, interactions: 531285}
benchmark: false
