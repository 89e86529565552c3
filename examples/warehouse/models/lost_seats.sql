-- Seats on cancelled flights, where the plane is known.
select carrier, count(*) as cancelled, coalesce(sum(seats), 0)::bigint as seats
from flights_cancelled
left join raw_planes using (tailnum)
group by carrier
order by carrier
